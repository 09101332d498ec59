//! The variables that tell a task where it runs.

use std::{collections::BTreeMap, env, ffi::OsString, path::PathBuf, process::Command};

use itertools::Itertools;

use super::Call;
use crate::{agent::os::guardian, model::Resource, transport::variables};

impl Call<'_> {
    /// The variables that this task would get as a command, such as `CUDA_VISIBLE_DEVICES` and a gang's `RANK`. `None`
    /// means that a variable inherited from the agent must be removed. A later entry overrides an earlier one.
    pub fn environment(&self) -> Vec<(&str, Option<OsString>)> {
        let node = self.node;
        let context = &self.assignment.context;
        let settings = self.settings();
        let spec = &context.job.spec;
        let grant = &context.grant;
        let text = |value: &dyn ToString| Some(OsString::from(value.to_string()));
        let file = |path: Option<PathBuf>| Some(std::path::absolute(path?).ok()?.into());
        let flag = |is_on: bool| is_on.then(|| "1".into());
        let gpus = node.spec.gpu_names(context.rank.as_ref().map_or(&grant.devices, |rank| &rank.devices));

        let mut all = vec![
            ("OMP_NUM_THREADS", env::var_os("OMP_NUM_THREADS").or_else(|| text(&self.threads()))),
            ("CUDA_VISIBLE_DEVICES", text(&gpus.join(","))),
            // This is removed, since AMD's runtime would prefer the agent's value to `CUDA_VISIBLE_DEVICES`.
            ("HIP_VISIBLE_DEVICES", None),
            ("BILLET_NODE", text(&node.spec.name)),
            ("BILLET_JOB", text(&context.job.job)),
            (variables::NAMESPACE, text(&spec.namespace).filter(|name| !name.is_empty())),
            (variables::UPLOAD, spec.environment.upload.and_then(|id| text(&id))),
            (variables::UPLOAD_DIR, self.upload_folder().map(Into::into)),
            (variables::PACKAGES, text(&spec.environment.packages.join("\n")).filter(|list| !list.is_empty())),
            (variables::TASK, text(&self.index())),
            (variables::ATTEMPT, text(&self.attempt())),
            ("BILLET_BUNDLE_INDEX", grant.bundle_index.and_then(|index| text(&index))),
            (variables::GROUP, spec.group.and_then(|group| text(&group))),
            (variables::INHERIT, flag(spec.inherit_placement_group)),
            (variables::ADDRESS, text(&settings.addresses.iter().join(","))),
            (variables::TOKEN, None),
            (variables::TOKEN_FILE, Some(node.directory.token_file().into())),
            (variables::CREDENTIALS, None),
            (variables::TLS_CA, file(settings.security.tls_ca)),
            (variables::TLS_IDENTITY, file(settings.security.tls_identity)),
            (variables::ALLOW_PLAINTEXT, flag(settings.security.allow_plaintext)),
        ];
        if node.has_gpus_in_bus_order {
            all.push(("CUDA_DEVICE_ORDER", text(&"PCI_BUS_ID")));
        }
        if let (Some(rank), Some(gang)) = (&context.rank, spec.gang) {
            all.extend([
                ("RANK", text(&self.index())),
                ("WORLD_SIZE", text(&gang.size)),
                ("LOCAL_RANK", text(&rank.local_rank)),
                ("LOCAL_WORLD_SIZE", text(&rank.local_world_size)),
                ("GROUP_RANK", text(&rank.group_rank)),
                ("MASTER_ADDR", text(&rank.master_address)),
                ("MASTER_PORT", text(&rank.master_port)),
                // If an outer torchrun has left this set, no rank listens on the port.
                ("TORCHELASTIC_USE_AGENT_STORE", None),
            ]);
        }
        all.extend(self.workdir().filter(|path| path.is_absolute()).map(|path| ("PWD", Some(path.into()))));
        all.extend(spec.env.iter().map(|(name, value)| (name.as_str(), text(value))));
        if let Some(folder) = node.environments.virtual_environment(&context.job) {
            let path = spec.env.get("PATH").map(OsString::from).or_else(|| env::var_os("PATH")).unwrap_or_default();
            all.push(("PATH", env::join_paths([folder.join("bin")].into_iter().chain(env::split_paths(&path))).ok()));
            all.push(("VIRTUAL_ENV", Some(folder.into())));
        }
        // These come last so that no job can replace them. The task's processes are found by them.
        all.push((variables::PARENT, settings.caller.parent.and_then(|parent| text(&parent))));
        all.push((guardian::MARK, text(&node.guardian.mark)));
        all
    }

    pub(in crate::agent) fn threads(&self) -> usize {
        self.assignment.context.job.spec.resources.get(&Resource::Cpu).ceiling().max(1)
    }

    /// Gives a process the task's variables and directory.
    pub(in crate::agent) fn configure(&self, command: &mut Command) {
        for (name, value) in self.environment() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let Some(workdir) = self.workdir() {
            command.current_dir(workdir);
        }
    }

    /// Whether its worker can take its variables after the interpreter has started. Python and the C library read some,
    /// such as `PYTHONPATH` and `LD_PRELOAD`, only at the start.
    pub(in crate::agent) fn can_be_forked(&self) -> bool {
        let spec = &self.assignment.context.job.spec;
        spec.workdir.is_none()
            && spec.environment.packages.is_empty()
            && spec.env.keys().all(|name| name.starts_with("BILLET_"))
    }

    /// The variables that can differ between the jobs and leases of one worker process. As the worker protocol asks, an
    /// unset variable is empty, and `BILLET_PARENT` lacks the task's index.
    pub(in crate::agent) fn changing_variables(&self) -> BTreeMap<String, String> {
        let names = ["BILLET_JOB", "BILLET_BUNDLE_INDEX", variables::NAMESPACE, variables::GROUP, variables::INHERIT];
        let values = self.environment().into_iter().filter(|(name, _)| names.contains(name));
        let values = values.map(|(name, value)| (name, value.unwrap_or_default().to_string_lossy().into_owned()));
        let without_index = self.as_parent().to_string().trim_end_matches(char::is_numeric).to_owned();
        values.chain([(variables::PARENT, without_index)]).map(|(name, value)| (name.into(), value)).collect()
    }
}
