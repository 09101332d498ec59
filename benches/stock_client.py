"""Prints the rates of unary `Submit` and `CreateOrGet` calls from stock grpcio, 64 at a time. Every result is checked."""

import importlib
import os
import sys
import tempfile
from collections import deque
from importlib.resources import files
from pathlib import Path
from typing import Any

import grpc
from grpc_tools import protoc
from measuring import check, timed

PROTO = Path(__file__).parents[1] / "proto"
CALLS, AT_ONCE, ROUNDS = 3000, 64, 5
TOKEN = [("authorization", f"Bearer {os.environ['BILLET_TOKEN']}")]


def call_many(method: Any, requests: list[Any]) -> list[Any]:
    replies, waiting = [], deque[Any]()
    for request in requests:
        if len(waiting) == AT_ONCE:
            replies.append(waiting.popleft().result())
        waiting.append(method.future(request, metadata=TOKEN))
    return replies + [call.result() for call in waiting]


def submissions(channel: Any) -> float:
    messages, services = (importlib.import_module(f"billet.v1.job_service_pb2{end}") for end in ("", "_grpc"))
    jobs, payloads, replies = services.JobServiceStub(channel), [b"%d" % it for it in range(CALLS)], []
    requests = [messages.SubmitRequest(spec={"handler": "echo"}, payloads=[it]) for it in payloads]
    seconds = timed(lambda: replies.extend(call_many(jobs.Submit, requests)))
    streams = (jobs.StreamResults(messages.StreamResultsRequest(id=it.job.id), metadata=TOKEN) for it in replies)
    check([page.results[0].value for pages in streams for page in pages], payloads)
    return CALLS / seconds


def creations(channel: Any) -> float:
    messages, services = (
        importlib.import_module(f"billet.v1.placement_group_service_pb2{end}") for end in ("", "_grpc")
    )
    groups, replies = services.PlacementGroupServiceStub(channel), []
    requests = [messages.CreateOrGetRequest(bundles=[{"resources": {"CPU": 0.0001}}])] * CALLS
    seconds = timed(lambda: replies.extend(call_many(groups.CreateOrGet, requests)))
    check(
        [len(call_many(groups.Remove, [messages.RemoveRequest(id=id) for id in {it.group.id for it in replies}]))],
        [CALLS],
    )
    return CALLS / seconds


def main(stubs: str) -> None:
    outputs = [f"--python_out={stubs}", f"--grpc_python_out={stubs}"]
    protoc.main(["", f"-I{PROTO}", f"-I{files('grpc_tools') / '_proto'}", *outputs, *map(str, PROTO.rglob("*.proto"))])
    # The stubs' package has the name of Billet's own.
    Path(stubs, "billet/__init__.py").touch()
    sys.path.insert(0, stubs)
    channel = grpc.insecure_channel(os.environ["BILLET_ADDRESS"])
    for _ in range(ROUNDS):
        print(submissions(channel), creations(channel))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
