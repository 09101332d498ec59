"""A client that has only the stubs that stock gRPC generates from `proto/`."""

import sys
from importlib.resources import files

from harness import ROOT

CLIENT = """
    import os, pathlib, grpc
    from billet.v1 import cluster_service_pb2 as cluster, cluster_service_pb2_grpc
    from billet.v1 import job_service_pb2 as job, job_service_pb2_grpc
    from billet.v1 import placement_group_service_pb2 as group, placement_group_service_pb2_grpc

    channel = grpc.insecure_channel(os.environ["BILLET_ADDRESS"])
    token = [("authorization", "Bearer " + pathlib.Path(".local/state/billet/token").read_text().strip())]
    print(cluster_service_pb2_grpc.ClusterServiceStub(channel).CheckAlive(cluster.CheckAliveRequest()).protocol_revision)

    groups = placement_group_service_pb2_grpc.PlacementGroupServiceStub(channel)
    request = group.CreateOrGetRequest(name="train", bundles=[{"resources": {"CPU": 1}}], wait={"seconds": 60})
    print(groups.CreateOrGet.future(request).exception().code().name)
    created = groups.CreateOrGet(request, metadata=token)
    print(group.Outcome.Name(created.outcome), group.State.Name(created.group.state))

    jobs = job_service_pb2_grpc.JobServiceStub(channel)
    spec = {"command": {"args": ["seq", "{}"]}, "placement_group_id": created.group.id}
    id = jobs.Submit(job.SubmitRequest(spec=spec, payloads=[b"2", b"900000"]), metadata=token).job.id
    for page in jobs.StreamResults(job.StreamResultsRequest(id=id), metadata=token):
        for result in page.results:
            read = job.ReadOutputRequest(id=id, index=result.index, channel="CHANNEL_STDOUT")
            pieces = [piece.data for piece in jobs.ReadOutput(read, metadata=token)] if result.output_on_node else []
            print(len(b"".join([result.stdout, *pieces]).split()))
"""


def test_groups_and_jobs_through_generated_stubs(cluster):
    cluster.add_agent("a")
    includes = [f"-I{ROOT}/proto", f"-I{files('grpc_tools') / '_proto'}"]
    outputs = ["--python_out=.", "--grpc_python_out=."]
    cluster.run(sys.executable, "-m", "grpc_tools.protoc", *includes, *outputs, *ROOT.glob("proto/billet/v1/*.proto"))
    # Hides Billet's own package.
    cluster.write("billet/__init__.py", "")
    printed = cluster.run(sys.executable, cluster.write("client.py", CLIENT))
    assert printed == "1\nUNAUTHENTICATED\nOUTCOME_CREATED STATE_READY\n2\n900000\n"
