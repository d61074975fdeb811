"""An HTTP front for server.py. In this folder, with an empty folder for the workers' metrics:

    PROMETHEUS_MULTIPROC_DIR=$(mktemp -d) gunicorn flask_app:app

gunicorn reads gunicorn.conf.py by itself.
"""

import os

from flask import Flask, request
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    REGISTRY,
    CollectorRegistry,
    generate_latest,
    multiprocess,
)

import pyamqprpc

app = Flask(__name__)

# This runs once, in gunicorn's master. Each worker connects anew at its first call.
bus = pyamqprpc.connect(exchange="example")
network = bus.client("example-network", timeout=10)


@app.get("/ports/<port_id>")
def get_port(port_id):
    return network.call("get_port", port_id=port_id)


@app.put("/groups/<group_id>")
def set_rules(group_id):
    return {"revision": network.call("set_rules", group_id=group_id, rules=request.json)}


@app.errorhandler(pyamqprpc.RemoteError)
def it_raised(error):
    return {"error": error.message}, 404 if error.exc_type == "LookupError" else 502


@app.errorhandler(pyamqprpc.NotExecuted)
def it_did_not_run(error):
    return {"error": str(error)}, 503


@app.errorhandler(pyamqprpc.OutcomeUnknown)
def it_may_have_run(error):
    return {"error": str(error)}, 504


@app.get("/metrics")
def metrics():
    registry = REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:  # then any worker answers for all
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry), {"Content-Type": CONTENT_TYPE_LATEST}
