"""JSON with oslo's own conversions of datetimes, sets and the rest."""

import json

from oslo_serialization import jsonutils

encode = json.JSONEncoder(separators=(",", ":"), default=jsonutils.to_primitive).encode
