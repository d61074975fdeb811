import queue
from typing import Any
from unittest.mock import patch

from django.test import TransactionTestCase

from .management.commands.serve import start
from .models import Site


class FleetTest(TransactionTestCase):
    def test_a_new_device_reaches_the_watchers_of_its_site(self) -> None:
        site, changes = Site.objects.create(name="Lima"), queue.Queue[Any]()
        with start("memory://") as bus, patch("fleet.views.fleet", bus.client("fleet")):
            bus.watch("sites", on_change=changes.put).subscribe(site.pk)
            self.assertEqual(changes.get(timeout=30).new.data, [])
            self.client.post(f"/sites/{site.pk}/devices", {"name": "switch"})
            self.assertEqual(changes.get(timeout=30).new.data, ["switch"])
