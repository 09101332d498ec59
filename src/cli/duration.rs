//! Durations as people write them: `90s` and `1h 30m`, or Slurm's `01:30:00`.

use std::time::Duration;

use anyhow::Context;

pub fn parse_duration(text: &str) -> anyhow::Result<Duration> {
    if !text.contains([':', '-']) {
        return Ok(humantime::parse_duration(text)?);
    }
    clock_seconds(text).map(Duration::from_secs).context("write it as 90s, 1h30m, MM:SS, HH:MM:SS or DAYS-HH:MM:SS")
}

fn clock_seconds(text: &str) -> Option<u64> {
    let units: &[u64] = match (text.contains('-'), text.matches(':').count()) {
        (true, 0..=2) => &[86_400, 3600, 60, 1],
        (false, 1) => &[60, 1],
        (false, 2) => &[3600, 60, 1],
        _ => return None,
    };
    let fields = text.replacen('-', ":", 1);
    let starts_right = text.split_once('-').is_none_or(|(days, _)| !days.contains(':'));
    let seconds = fields.split(':').zip(units).map(|(field, unit)| Some(u64::from(field.parse::<u32>().ok()?) * unit));
    seconds.sum::<Option<u64>>().filter(|_| starts_right)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_times_are_read() {
        let seconds = |text| parse_duration(text).ok().map(|it| it.as_secs());
        for (text, expected) in [
            ("01:00:00", 3600),
            ("10:30", 630),
            ("2-12", 216_000),
            ("1-00:01", 86_460),
            ("1-00:00:01", 86_401),
            ("1h 1s", 3601),
        ] {
            assert_eq!(seconds(text), Some(expected), "{text}");
        }
        for text in ["10", "-5s", "1:2:3:4", "1:2-3", "1-2-3", ":", "1::2"] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }
}
