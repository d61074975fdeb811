"""Usage: uvicorn fastapi_app:app"""

import asyncio
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request

import pyamqprpc


async def call(client, method, /, *args, **kwargs):
    future = await asyncio.to_thread(client.submit, method, *args, **kwargs)
    return await asyncio.wrap_future(future)


@asynccontextmanager
async def lifespan(app):
    with pyamqprpc.connect(lazy=True) as bus:
        yield {"ports": bus.client("ports", timeout=10)}


app = FastAPI(lifespan=lifespan)


@app.get("/ports/{port_id}")
async def get_port(port_id: str, request: Request):
    return await call(request.state.ports, "get", port_id=port_id)
