//! The bare relay: a tonic server that passes batches from a client to a worker and back, with no logic.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream::BoxStream};
use tokio::sync::{Mutex, mpsc};
use tonic::{Request, Response, Status, Streaming, transport::Channel};

use self::generated::{Batch, Empty, Version, relay_client::RelayClient, relay_server};
use crate::cluster::{Process, free_address, role, until};

mod generated {
    tonic::include_proto!("billet.bench");
}

const BATCH: usize = 256;
const BATCHES_IN_FLIGHT: usize = 64;

type Line = (mpsc::UnboundedSender<Batch>, Mutex<Option<mpsc::UnboundedReceiver<Batch>>>);
type Batches = BoxStream<'static, Result<Batch, Status>>;

struct Server {
    to_worker: Line,
    to_client: Line,
}

fn drain(mut receiver: mpsc::UnboundedReceiver<Batch>) -> impl Stream<Item = Batch> {
    futures_util::stream::poll_fn(move |context| receiver.poll_recv(context))
}

async fn join(mut incoming: Streaming<Batch>, onward: &Line, back: &Line) -> Result<Response<Batches>, Status> {
    let onward = onward.0.clone();
    tokio::spawn(async move {
        while let Ok(Some(batch)) = incoming.message().await {
            _ = onward.send(batch);
        }
    });
    let back = back.1.lock().await.take().ok_or_else(|| Status::already_exists("one of each at a time"))?;
    Ok(Response::new(drain(back).map(Ok).boxed()))
}

#[tonic::async_trait]
impl relay_server::Relay for Server {
    type ClientStream = Batches;
    type WorkerStream = Batches;

    async fn client(&self, request: Request<Streaming<Batch>>) -> Result<Response<Batches>, Status> {
        join(request.into_inner(), &self.to_worker, &self.to_client).await
    }

    async fn worker(&self, request: Request<Streaming<Batch>>) -> Result<Response<Batches>, Status> {
        join(request.into_inner(), &self.to_client, &self.to_worker).await
    }

    async fn check_alive(&self, _: Request<Empty>) -> Result<Response<Version>, Status> {
        Ok(Response::new(Version { version: "0.1.0".into() }))
    }
}

pub async fn serve(address: &str) -> Result<()> {
    let [to_worker, to_client] =
        [(); 2].map(|()| mpsc::unbounded_channel()).map(|(sender, receiver)| (sender, Mutex::new(Some(receiver))));
    let service = relay_server::RelayServer::new(Server { to_worker, to_client });
    Ok(tonic::transport::Server::builder().add_service(service).serve(address.parse()?).await?)
}

async fn connect(address: &str) -> Result<RelayClient<Channel>> {
    Ok(RelayClient::connect(format!("http://{address}")).await?)
}

pub async fn work(address: &str) -> Result<()> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let mut incoming = connect(address).await?.worker(drain(receiver)).await?.into_inner();
    while let Some(batch) = incoming.message().await? {
        sender.send(batch)?;
    }
    Ok(())
}

pub struct Relay {
    pub address: String,
    sender: mpsc::UnboundedSender<Batch>,
    incoming: Streaming<Batch>,
    _processes: [Process; 2],
}

impl Relay {
    pub async fn start() -> Result<Self> {
        let address = free_address()?;
        let server = Process(role(&["relay", &address])?.spawn()?);
        until(async || connect(&address).await.is_ok()).await?;
        let worker = Process(role(&["relay-worker", &address])?.spawn()?);
        let (sender, receiver) = mpsc::unbounded_channel();
        let incoming = connect(&address).await?.client(drain(receiver)).await?.into_inner();
        Ok(Self { address, sender, incoming, _processes: [worker, server] })
    }

    /// Payloads per second, with `ahead` batches of `size` on their way.
    async fn pass(&mut self, payloads: &[Bytes], size: usize, ahead: usize) -> Result<f64> {
        let (started, mut unsent) =
            (Instant::now(), payloads.chunks(size).map(|chunk| Batch { payloads: chunk.to_vec() }));
        unsent.by_ref().take(ahead).try_for_each(|batch| self.sender.send(batch))?;
        for expected in payloads.chunks(size) {
            ensure!(
                self.incoming.message().await?.context("the relay has gone")?.payloads == expected,
                "a batch came back changed"
            );
            unsent.next().map_or(Ok(()), |batch| self.sender.send(batch))?;
        }
        Ok(payloads.len() as f64 / started.elapsed().as_secs_f64())
    }

    pub async fn rate(&mut self, payloads: &[Bytes]) -> Result<f64> {
        self.pass(payloads, BATCH, BATCHES_IN_FLIGHT).await
    }

    pub async fn micros_each(&mut self, payloads: &[Bytes]) -> Result<f64> {
        Ok(1e6 / self.pass(payloads, 1, 1).await?)
    }
}
