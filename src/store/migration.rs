//! Gives the records of an older format the meaning that they had.

use std::sync::Arc;

use crate::model::{FailureKind, Program, records::Record};

/// In format 1 these were text, and only `{}` was replaced in a command.
const NEW_REPLACEMENTS: [&str; 5] = ["{.}", "{/}", "{//}", "{/.}", "{#}"];

pub fn from_format_1(mut record: Record) -> Record {
    if let Record::Job(job) = &mut record
        && job.finished.is_none()
        && let Program::Command { args, .. } = &mut Arc::make_mut(&mut job.spec).program
    {
        if args.iter().any(|argument| argument.contains(r"\{}")) {
            let why =
                r"this release takes \{} for text, and cannot run the stored command as it was meant; submit it again";
            job.stopped.get_or_insert(FailureKind::Refused.because(why));
        }
        for argument in args {
            *argument = NEW_REPLACEMENTS.iter().fold(argument.clone(), |text, it| text.replace(it, &format!(r"\{it}")));
        }
    }
    record
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{JobId, JobSpec, Time, records::JobRecord, template};

    fn migrated(argument: &str) -> JobRecord {
        let (id, spec, submitted) = (JobId(1), Arc::new(JobSpec::command([argument])), Time::ZERO);
        let job =
            JobRecord { id, spec, tasks: 1, request_id: None, submitted, stopped: None, finished: None, read: None };
        let Record::Job(job) = from_format_1(Record::Job(job)) else { unreachable!() };
        job
    }

    #[test]
    fn a_queued_command_runs_as_it_would_have_or_fails() {
        for argument in ["{}", "{.} {} {#}", r"\{/} {//}{/.}", "{{}.}"] {
            let job = migrated(argument);
            let Program::Command { args, .. } = &job.spec.program else { unreachable!() };
            assert_eq!(template::expand(args, false, b"in/a.txt", 0), [&*argument.replace("{}", "in/a.txt")]);
            assert_eq!(job.stopped, None);
        }
        assert!(migrated(r"folder\{}").stopped.is_some());
    }
}
