//! Compiles the protobuf files with protox, so that building needs no protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;
use tonic_prost_build::Config;

const API: [&str; 8] = [
    "billet/v1/actor_service.proto",
    "billet/v1/agent_service.proto",
    "billet/v1/cluster_service.proto",
    "billet/v1/job_service.proto",
    "billet/v1/placement_group_service.proto",
    "billet/v1/upload_service.proto",
    "billet/v1/value_service.proto",
    "billet/v1/worker.proto",
];
const PRIVATE: [&str; 3] = ["records.proto", "etcd.proto", "data_port.proto"];
const FOLDERS: [&str; 4] = ["proto", "src/wire/proto", "src/store/proto", "benches/proto"];

fn main() -> Result<(), Box<dyn Error>> {
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed={folder}");
    }

    let api = protox::compile(API.iter().chain(&["health.proto"]), FOLDERS)?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("api.bin"), api.encode_to_vec())?;

    let all = protox::compile(API.iter().chain(&PRIVATE), FOLDERS)?;
    let mut config = Config::new();
    config.enable_type_names();
    tonic_prost_build::configure()
        .codec_path("crate::wire::codec::Codec")
        .bytes(".billet")
        .btree_map(".")
        .boxed(".billet.v1.ToActor.message.start")
        .compile_fds_with_config(all, config)?;
    tonic_prost_build::configure()
        .extern_path(".grpc.health.v1.HealthCheckRequest", "::tonic_health::pb::HealthCheckRequest")
        .extern_path(".grpc.health.v1.HealthCheckResponse", "::tonic_health::pb::HealthCheckResponse")
        .build_client(false)
        .compile_fds(protox::compile(["health.proto"], FOLDERS)?)?;
    tonic_prost_build::configure().bytes(".").compile_fds(protox::compile(["relay.proto"], FOLDERS)?)?;
    Ok(())
}
