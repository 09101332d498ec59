//! What the graph keeps of finished tasks: only what it takes to make a lost value again, and within a budget.

use super::{
    FutureId, Graph, Step,
    node::{State, Weights},
};
use crate::model::{Failure, FailureKind};

impl Graph {
    /// Drops what nobody needs of the node: its value, its recipe, or all of it.
    pub(super) fn collect(&mut self, id: FutureId) {
        let Some(node) = self.nodes.get(&id).filter(|node| !node.is_under_way()) else { return };
        let is_wanted = node.users + node.mentions > 0;
        // Only values can be lost. A small result is here, and needs no recipe.
        let may_be_lost = node.stored().is_some() || matches!(node.state, State::Absent(_));
        let keeps_recipe = is_wanted && may_be_lost && node.can_run_again();
        if !is_wanted || (keeps_recipe && node.users == 0) {
            self.set_state(id, State::Absent(forgotten()));
        }
        if !keeps_recipe {
            self.drop_recipe(id);
        }
        self.charge(id);
        if !is_wanted {
            self.nodes.remove(&id);
        }
    }

    fn drop_recipe(&mut self, id: FutureId) {
        for input in self.node(id).recipe.take().into_iter().flat_map(|recipe| recipe.inputs) {
            self.node(input).mentions -= 1;
            self.steps.push_back(Step::Collect(input));
        }
    }

    pub(super) fn forget_heaviest(&mut self) {
        let (_, id) = *self.lineage.last().expect("something is charged");
        if self.node(id).users == 0 {
            self.set_state(id, State::Absent(forgotten()));
        }
        self.drop_recipe(id);
        self.charge(id);
    }

    /// Brings the node's part of the two sums up to date.
    pub(super) fn charge(&mut self, id: FutureId) {
        let node = self.node(id);
        let weights @ Weights { lineage, argument } = node.weights();
        let Weights { lineage: old_lineage, argument: old_argument } = std::mem::replace(&mut node.charged, weights);
        self.argument_bytes = self.argument_bytes + argument - old_argument;
        if lineage != old_lineage {
            self.lineage_bytes = self.lineage_bytes + lineage - old_lineage;
            self.lineage.remove(&(old_lineage, id));
            if lineage > 0 {
                self.lineage.insert((lineage, id));
            }
        }
    }
}

fn forgotten() -> Failure {
    FailureKind::ValueLost.because("a value is lost, and what it was made from was too much for its owner to remember")
}
