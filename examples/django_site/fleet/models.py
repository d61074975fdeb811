from uuid import uuid4

from django.db import models


class Site(models.Model):
    name = models.TextField()


class Device(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4)
    name = models.TextField()
    site = models.ForeignKey(Site, on_delete=models.CASCADE)
    site_id: int
