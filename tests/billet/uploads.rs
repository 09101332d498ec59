//! Folders that are sent to the nodes.

use std::{fs, os::unix::fs::symlink};

use billet::{
    JobSpec,
    api::{self, upload_service_client::UploadServiceClient},
    model::Environment,
};

use crate::cluster::{Cluster, HOLD, read, sorted_lines};

fn write(cluster: &Cluster, files: &[(&str, &str)]) {
    for (name, text) in files {
        let path = cluster.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

fn kept(cluster: &Cluster, kind: &str) -> usize {
    let folders = fs::read_dir(cluster.path(".local/state/billet/agents/a/environments")).unwrap();
    folders.filter(|it| it.as_ref().unwrap().file_name().to_str().unwrap().starts_with(kind)).count()
}

#[test]
fn ignored_files_stay_behind_and_each_run_has_a_copy_of_its_own() {
    let cluster = Cluster::start("", &["CPU=1"]);
    write(
        &cluster,
        &[
            ("work/.gitignore", "*.log\r\ndata/\r\n"),
            ("work/.billetignore", "!data/\n"),
            ("work/data/ü b.csv", "1\n"),
            ("work/run.log", ""),
            ("work/.git/HEAD", ""),
            ("work/env/pyvenv.cfg", ""),
            ("outside", "kept\n"),
        ],
    );
    symlink("../outside", cluster.path("work/out")).unwrap();
    symlink(cluster.path("work/data"), cluster.path("work/in")).unwrap();
    let found = cluster.billet("run --upload work -- find . -mindepth 1").ok();
    assert_eq!(sorted_lines(&found), ["./.billetignore", "./.gitignore", "./data", "./data/ü b.csv", "./in", "./out"]);

    for _ in 0..2 {
        let change = "run --upload work -- sh -c 'cat out in/*; echo 2 >> in/ü\\ b.csv'";
        assert_eq!(cluster.billet(change).ok(), "kept\n1\n");
    }
    assert_eq!(read(cluster.path("work/data/ü b.csv")), "1\n");
    assert_eq!(kept(&cluster, "archive"), 1);

    let mut nested = cluster.command("run --upload .. -- billet run -- ls");
    assert_eq!(cluster.spawn(nested.current_dir(cluster.path("work/data"))).finish().ok(), "ü b.csv\n");
}

#[test]
fn a_detached_job_keeps_its_upload_through_a_restart_of_the_server() {
    let mut cluster = Cluster::start("", &[]);
    let text: String =
        (0..400_000).map(|number: u64| format!("{}\n", number.wrapping_mul(0x9e37_79b9_7f4a_7c15))).collect();
    write(&cluster, &[("work/numbers", &text)]);
    let id = cluster.billet("run --detach --upload work -- cat numbers").ok();
    fs::remove_dir_all(cluster.path("work")).unwrap();
    cluster.start_server();
    cluster.add_agent("--name a");
    assert!(cluster.billet(&format!("job output --follow {id}")).ok() == text);
}

#[test]
fn a_folder_past_the_limit_is_refused_with_its_largest_files() {
    let cluster = Cluster::stopped("");
    write(&cluster, &[("work/small", "a")]);
    fs::File::create(cluster.path("work/weights.bin")).unwrap().set_len(1 << 40).unwrap();
    cluster.billet("run --upload work -- true").fails(2, "The largest are weights.bin (1.0 TiB), small");
    cluster.billet("run --upload missing -- true").fails(2, "cannot upload missing");
    cluster.billet("run --package=--index-url=x -- true").fails(2, "is not a requirement");
}

#[test]
fn unused_folders_are_removed_within_the_budget_and_those_in_use_stay() {
    let mut cluster = Cluster::start("", &[]);
    cluster.add_agent("--name a --resources CPU=2 --max-environment-disk 1B");
    write(&cluster, &[("held/file", "held\n")]);
    let hold = HOLD.replace("started", "~/started").replace("-e go", "-e ~/go").replace("echo done", "cat file");
    let held = cluster.background(&format!("run --upload held -- {hold}"));
    cluster.until_exists("started");
    for number in 0..4 {
        write(&cluster, &[("work/file", &number.to_string())]);
        assert_eq!(cluster.billet("run --upload work -- cat file").ok(), number.to_string());
    }
    assert_eq!(kept(&cluster, ""), 2);
    cluster.touch("go");
    assert_eq!(held.finish().ok(), "held\n");
}

#[tokio::test]
async fn an_archive_cannot_write_outside_its_folder() {
    let cluster = Cluster::start("", &["CPU=1"]);
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    let header = |kind| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(0);
        header.set_mode(0o644);
        header
    };
    archive.append_link(&mut header(tar::EntryType::Symlink), "link", cluster.home.path()).unwrap();
    archive.append_data(&mut header(tar::EntryType::Regular), "link/escaped", std::io::empty()).unwrap();
    let archive = archive.into_inner().unwrap().finish().unwrap().into();

    let mut uploads = UploadServiceClient::with_interceptor(cluster.channel().await, cluster.token());
    let stored = uploads.store_upload(api::StoreUploadRequest { archive, owner_id: String::new() }).await.unwrap();
    let environment = Environment { upload: Some(stored.get_ref().id.parse().unwrap()), packages: Vec::new() };
    let owner = cluster.client().owner().await.unwrap();
    let mut job = owner.open(JobSpec { environment, ..JobSpec::command(["true"]) }).unwrap();
    job.submit("").unwrap();
    assert!(job.result().await.unwrap().failure().unwrap().message.contains("cannot unpack"));
    assert!(!cluster.path("escaped").exists());
}
