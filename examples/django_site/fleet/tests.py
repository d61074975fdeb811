import queue
from unittest.mock import patch

from django.test import TransactionTestCase

from .management.commands.serve import start
from .models import Site


class FleetTest(TransactionTestCase):
    def test_a_new_device_reaches_the_watchers_of_its_site(self):
        site, changes = Site.objects.create(name="Lima"), queue.Queue()
        with start("memory://") as bus, patch("fleet.views.fleet", bus.client("fleet")):
            bus.watch("sites", on_change=changes.put).subscribe(site.id)
            self.assertEqual(changes.get(timeout=30).new.data, [])
            self.client.post(f"/sites/{site.id}/devices", {"name": "switch"})
            self.assertEqual(changes.get(timeout=30).new.data, ["switch"])
