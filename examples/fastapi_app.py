"""Usage: uvicorn fastapi_app:app"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse

import pyamqprpc


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with pyamqprpc.connect(lazy=True) as bus:
        # Making a watch can wait for the broker, so a thread does it.
        networks: pyamqprpc.Watch[Any]
        networks = await asyncio.to_thread(bus.watch, "networks", everything=True)
        yield {"ports": bus.client("ports", timeout=10), "networks": networks}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(pyamqprpc.Unavailable)
async def unavailable(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": "try again later"}, status_code=503)


@app.get("/ports/{port_id}")
async def get_port(port_id: str, request: Request) -> Any:
    return await request.state.ports.aio.call("get", port_id=port_id)


@app.get("/ports")
async def list_ports(request: Request) -> StreamingResponse:
    ports = request.state.ports.aio.stream("list_ports")
    await ports.ready()  # Once the response has begun, an error can no longer set its status.
    lines = (json.dumps(port) + "\n" async for port in ports)
    return StreamingResponse(lines, media_type="application/x-ndjson")


@app.get("/networks/{network_id}")
async def get_network(network_id: str, request: Request) -> Any:
    try:
        # With no timeout to wait for, a read from the cache never blocks the loop.
        network = request.state.networks.get(network_id, timeout=0)
    except pyamqprpc.CallTimeout:
        raise HTTPException(503, "the cache is still being filled") from None
    if network is None:
        raise HTTPException(404)
    return network.data
