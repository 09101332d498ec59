"""Prints the rate of unary `Submit` calls from stock grpcio, one at a time, with every result read and checked."""

import importlib
import os
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import grpc
from grpc_tools import protoc

PROTO = Path(__file__).parents[1] / "proto"
CALLS, ROUNDS = 1000, 5


def main(stubs: str) -> None:
    outputs = [f"--python_out={stubs}", f"--grpc_python_out={stubs}"]
    protoc.main(["", f"-I{PROTO}", f"-I{files('grpc_tools') / '_proto'}", *outputs, *map(str, PROTO.rglob("*.proto"))])
    # The stubs' package has the name of Billet's own.
    Path(stubs, "billet/__init__.py").touch()
    sys.path.insert(0, stubs)
    messages, services = (importlib.import_module(f"billet.v1.job_service_pb2{end}") for end in ("", "_grpc"))
    jobs = services.JobServiceStub(grpc.insecure_channel(os.environ["BILLET_ADDRESS"]))
    token = [("authorization", f"Bearer {os.environ['BILLET_TOKEN']}")]
    request = messages.SubmitRequest(spec={"command": {"args": ["/bin/true"]}})
    for _ in range(ROUNDS):
        started = time.perf_counter()
        for id in [jobs.Submit(request, metadata=token).job.id for _ in range(CALLS)]:
            (page,) = jobs.StreamResults(messages.StreamResultsRequest(id=id), metadata=token)
            if page.results[0].HasField("failure"):
                raise RuntimeError(page.results[0].failure.message)
        print(CALLS / (time.perf_counter() - started))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
