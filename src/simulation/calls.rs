//! Orders of events around calls that random faults seldom hit.

use super::{World, ms};
use crate::model::{ActorId, ActorSpec, ActorState, JobId, records::StopMode};

impl World {
    /// Returns an actor that has answered a first call.
    fn with_actor() -> (Self, ActorId) {
        let mut world = Self::with_nodes(&["CPU=1"]);
        let actor = world.scheduler().create_or_get_actor(ActorSpec::new("work", "").into()).unwrap().1.record.id;
        world.call(actor, 0);
        world.expect_replies();
        (world, actor)
    }

    /// Returns an actor whose next call goes directly.
    fn with_direct_actor() -> (Self, ActorId) {
        let (mut world, actor) = Self::with_actor();
        while world.direct_calls == 0 {
            assert!(world.call_starts.len() < 20, "no call goes directly");
            world.call(actor, 0);
            world.expect_replies();
        }
        (world, actor)
    }

    #[track_caller]
    fn expect_replies(&mut self) {
        self.run_until(ms(1000), |world| world.have_calls_ended());
        self.check_calls(true);
    }

    /// The owner sends what it has, and hears nothing for a while.
    fn send_and_freeze(&mut self) {
        self.send_from_owner(0);
        self.owners[0].frozen_until = self.now + ms(100);
    }

    fn close(&mut self, actor: ActorId) {
        self.run_for(ms(5));
        self.scheduler().remove_actor(&actor.into(), StopMode::Close).unwrap();
        self.run_until(ms(50), |world| world.leader().actor(&actor.into()).unwrap().state == ActorState::Ended);
        self.run_for(ms(5));
    }
}

#[test]
fn a_call_on_an_old_route_does_not_overtake_one_that_was_lost() {
    let (mut world, actor) = World::with_actor();
    world.cut_node(0);
    world.nodes[0].cut_off_until = world.now + ms(10);
    for _ in 0..2 {
        world.call(actor, 0);
        world.send_and_freeze();
        world.run_for(ms(30));
    }
    world.expect_replies();
}

#[test]
fn replies_that_wait_for_credit_arrive_before_the_word_that_their_actor_has_closed() {
    let (mut world, actor) = World::with_actor();
    (0..8).for_each(|_| world.call(actor, 70_000));
    world.send_and_freeze();
    world.close(actor);
    world.expect_replies();
}

#[test]
fn a_new_server_lets_a_slow_node_bring_the_last_replies_of_an_actor_that_has_closed() {
    let (mut world, actor) = World::with_actor();
    world.call(actor, 0);
    world.send_and_freeze();
    world.close(actor);
    world.crash();
    world.cut_owner(0);
    world.nodes[0].cut_off_until = world.now + ms(300);
    world.start_server();
    world.expect_replies();
}

#[test]
fn a_direct_call_and_its_reply_need_nothing_of_the_server() {
    let (mut world, actor) = World::with_direct_actor();
    world.crash();
    world.call(actor, 0);
    world.expect_replies();
}

#[test]
fn a_direct_call_or_reply_that_is_lost_goes_through_the_server() {
    for is_call_delivered in [false, true] {
        let (mut world, actor) = World::with_direct_actor();
        world.call(actor, 0);
        if is_call_delivered {
            world.step_direct_connections();
        }
        world.silence_direct_connection(JobId(actor.0));
        world.expect_replies();
        assert_eq!(world.direct_calls, 2);
    }
}

#[test]
fn a_direct_reply_that_is_lost_arrives_before_the_word_that_its_actor_has_closed() {
    let (mut world, actor) = World::with_direct_actor();
    world.call(actor, 0);
    world.step_direct_connections();
    world.silence_direct_connection(JobId(actor.0));
    world.close(actor);
    world.expect_replies();
}
