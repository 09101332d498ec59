//! Two-way streams: frames arrive in order, each after its own delay, and heartbeats fill the silences.

use std::{collections::VecDeque, time::Duration};

use crate::model::{Time, limits};

pub struct Stream<Said, Told> {
    pub server: u64,
    pub said: Direction<Said>,
    pub told: Direction<Told>,
    pub is_greeted: bool,
}

pub struct Direction<Message> {
    /// Messages that wait for an urgent one or a heartbeat.
    unsent: Vec<Message>,
    frames: VecDeque<(Time, Vec<Message>)>,
    last_beat: Time,
    last_arrival: Time,
}

impl<Said, Told> Stream<Said, Told> {
    pub fn to(server: u64, now: Time) -> Self {
        Self { server, said: Direction::new(now), told: Direction::new(now), is_greeted: false }
    }

    /// Whether the peer gives the server up.
    pub fn is_silent(&self, heartbeat: Option<Duration>, now: Time) -> bool {
        now > self.told.last_arrival + 2 * heartbeat.unwrap_or(limits::LONGEST_HEARTBEAT)
    }
}

impl<Message> Direction<Message> {
    pub fn new(now: Time) -> Self {
        Self { unsent: Vec::new(), frames: VecDeque::new(), last_beat: now, last_arrival: now }
    }

    pub fn add(&mut self, messages: impl IntoIterator<Item = Message>) {
        self.unsent.extend(messages);
    }

    /// Puts a copy of a message ahead of all that are on their way, as happens to cancels behind large payloads.
    pub fn add_early(&mut self, message: Message) {
        self.frames.front_mut().map_or(&mut self.unsent, |(_, frame)| frame).insert(0, message);
    }

    pub fn send(&mut self, arrival: Time) {
        self.frames.push_back((arrival, std::mem::take(&mut self.unsent)));
    }

    /// Sends an empty frame if a heartbeat is due, and returns whether one was.
    pub fn beat(&mut self, heartbeat: Duration, now: Time, arrival: Time) -> bool {
        let is_due = now >= self.last_beat + heartbeat;
        if is_due {
            self.last_beat = now;
            self.frames.push_back((arrival, Vec::new()));
        }
        is_due
    }

    /// `None` if no frame has arrived, not even an empty one.
    pub fn receive(&mut self, now: Time) -> Option<Vec<Message>> {
        let mut messages = self.frames.pop_front_if(|(time, _)| *time <= now)?.1;
        while let Some((_, more)) = self.frames.pop_front_if(|(time, _)| *time <= now) {
            messages.extend(more);
        }
        self.last_arrival = now;
        Some(messages)
    }
}
