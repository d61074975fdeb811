"""Usage: uvicorn fastapi_app:app"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request

import pyamqprpc


async def call(client: pyamqprpc.Client, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    future = await asyncio.to_thread(client.submit, method, *args, **kwargs)
    return await asyncio.wrap_future(future)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, pyamqprpc.Client]]:
    with pyamqprpc.connect(lazy=True) as bus:
        yield {"ports": bus.client("ports", timeout=10)}


app = FastAPI(lifespan=lifespan)


@app.get("/ports/{port_id}")
async def get_port(port_id: str, request: Request) -> Any:
    return await call(request.state.ports, "get", port_id=port_id)
