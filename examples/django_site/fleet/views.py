from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

import pyamqprpc

from .api import Fleet, SiteNotFound

fleet = pyamqprpc.connect(lazy=True).client("fleet", timeout=10)


@require_POST
def add_device(request: HttpRequest, site_id: int) -> JsonResponse:
    try:
        device = fleet.call(Fleet.add_device, request.POST["name"], site_id)
    except SiteNotFound as error:
        return JsonResponse({"error": str(error)}, status=404)
    except pyamqprpc.NotExecuted:
        return JsonResponse({"error": "nothing was added; try again"}, status=503)
    except pyamqprpc.OutcomeUnknown:
        return JsonResponse({"error": "the device may have been added"}, status=504)
    return JsonResponse({"id": device.id}, status=201)


urlpatterns = [path("sites/<int:site_id>/devices", add_device)]
