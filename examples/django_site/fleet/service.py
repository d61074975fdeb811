from django.db import transaction

from .api import DeviceInfo, Fleet, SiteNotFound
from .models import Device, Site


class FleetService(Fleet):
    @transaction.atomic
    def add_device(self, name: str, site_id: int) -> DeviceInfo:
        if not Site.objects.filter(id=site_id).exists():
            raise SiteNotFound(f"there is no site {site_id}")
        device = Device.objects.create(name=name, site_id=site_id)
        return DeviceInfo(device.id, device.name, device.site_id)
