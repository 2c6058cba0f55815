"""The moment between the engine's end and the process's, which is too short to catch outside."""

import asyncio
import socket
from types import SimpleNamespace

import httpx

from redshard_router.api.adapters import Adapters
from redshard_router.api.app import create_app
from redshard_router.api.chats import ChatRenderer
from redshard_router.api.engine_client import EngineClient
from redshard_router.api.metrics import Metrics
from redshard_router.api.service import Service
from redshard_router.messages import Ready, Start, Update
from redshard_router.settings import Settings
from redshard_router.text.defaults import GenerationDefaults
from redshard_router.text.tokenizer import Tokenizer
from redshard_router.wire import frame


def test_without_an_engine_health_and_new_requests_get_503_and_gauges_read_zero(folder):
    async def scenario():
        ours, theirs = socket.socketpair()
        tokenizer, metrics = Tokenizer(folder), Metrics()
        start = Start(Settings(model="fake"), str(folder), tokenizer.size)
        engine = EngineClient([SimpleNamespace(channel=ours)], start, metrics)
        await engine.start()
        theirs.sendall(frame(Ready(64, tokenizer.size, 64, 16)) + frame(Update(running=3)))
        service = Service(
            settings=start.settings,
            folder=folder,
            tokenizer=tokenizer,
            chats=ChatRenderer(folder, tokenizer, start.settings),
            defaults=GenerationDefaults(),
            eos=start.eos,
            engine=engine,
            limits=await engine.ready(),
            metrics=metrics,
            adapters=Adapters(start.settings, folder.joinpath),
        )
        transport = httpx.ASGITransport(create_app(service))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as http:
            await asyncio.sleep(0)
            assert (await http.get("/health")).status_code == 200
            assert "redshard_requests_running 3.0" in (await http.get("/metrics")).text
            engine.stop()
            assert (await http.get("/health/live")).status_code == 503
            assert (await http.get("/health")).status_code == 503
            assert "redshard_requests_running 0.0" in (await http.get("/metrics")).text
            reply = await http.post("/v1/completions", json={"prompt": "a", "stream": True})
            assert (reply.status_code, metrics.outcomes["error"]) == (503, 1)

    asyncio.run(scenario())
