//! The default store: one redb file in the server's data directory.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use bytes::Bytes;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use tokio::task::spawn_blocking;

use super::format;
use crate::{model::records::Write, system};

pub const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");
/// Every record is in memory anyway, so the cache only serves writes.
const CACHE_BYTES: usize = 16 << 20;

pub struct Embedded {
    database: Arc<Database>,
    path: PathBuf,
    _lock: File,
}

impl Embedded {
    /// Makes the directory and an empty store if there are none.
    pub async fn open(directory: PathBuf) -> anyhow::Result<Self> {
        let path = directory.join("store.redb");
        let lock = system::lock_directory(&directory, "server", "stop that one, or pass another --data-dir")
            .with_context(|| format!("cannot use the data directory {}", directory.display()))?;
        if !path.try_exists()? {
            create(&path, Vec::new()).with_context(|| format!("cannot create the store {}", path.display()))?;
        }
        let file = path.clone();
        let opened = spawn_blocking(|| {
            Database::builder().set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).open(file)
        })
        .await;
        let database = opened.map_err(anyhow::Error::from).and_then(|opened| Ok(opened?));
        let database = database.with_context(|| {
            format!("cannot open the store {}; if it is damaged, restore it from a backup", path.display())
        })?;
        Ok(Self { database: Arc::new(database), path, _lock: lock })
    }

    pub(super) async fn values(&self) -> anyhow::Result<Vec<Bytes>> {
        let database = self.database.clone();
        let values = spawn_blocking(move || -> anyhow::Result<_> {
            let table = database.begin_read()?.open_table(RECORDS)?;
            table.iter()?.map(|entry| Ok(Bytes::copy_from_slice(entry?.1.value()))).collect()
        });
        values.await?.with_context(|| format!("cannot read the store {}", self.path.display()))
    }

    /// Blocks the calling thread.
    pub(super) fn commit(&self, writes: Vec<Write>) -> anyhow::Result<()> {
        commit(&self.database, format::encode_last(writes))
            .with_context(|| format!("cannot write to the store {}", self.path.display()))
    }

    /// A store that was not closed is repaired when it is next opened.
    pub(super) async fn close(self) -> anyhow::Result<()> {
        let database = Arc::into_inner(self.database);
        Ok(spawn_blocking(|| database.map_or(Ok(()), Database::close)).await??)
    }
}

/// Makes a store file of another store's values, after the checks that a server makes when it loads them.
pub fn write_backup(path: &Path, values: Vec<Bytes>) -> anyhow::Result<()> {
    create(path, format::decode_all(values)?.into_iter().map(Write::Put).collect())
}

/// Builds the store under another name first, so that an empty or partial file is always damage and never a new store.
fn create(path: &Path, writes: Vec<Write>) -> anyhow::Result<()> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().unwrap_or(&path);
    let file = tempfile::NamedTempFile::new_in(directory)?;
    let database = Database::create(file.path())?;
    commit(&database, writes.into_iter().map(format::encode))?;
    database.close()?;
    file.persist_noclobber(&path)?;
    Ok(File::open(directory)?.sync_all()?)
}

pub(super) fn commit(database: &Database, changes: impl Iterator<Item = format::Change>) -> anyhow::Result<()> {
    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(RECORDS)?;
    for (key, value) in changes {
        match value {
            Some(value) => table.insert(key.as_bytes(), value.as_slice())?,
            None => table.remove(key.as_bytes())?,
        };
    }
    drop(table);
    Ok(transaction.commit()?)
}
