//! Unbalanced Tree Search (UTS): counting the nodes of a binomial tree that is made as it is explored.
//!
//! Most subtrees are tiny and a few are huge, so ranks must steal work. One that finds none leaves
//! its name with a few others, its lifelines, and its task ends. They start it again when they have
//! nodes to spare. So the search is over when no task is left, which `quiesce` detects.

mod tree;

use std::sync::{Arc, Mutex, MutexGuard};

use gasline::{Handler, MainResult, Object, Rank, Task, World};

use self::tree::{Census, Node, Tree};
use super::{Outcome, check, random, timed};

/// The nodes that a rank explores between two offers of work.
const STINT: usize = 128;

/// The ranks that a thief tries at random before it turns to its lifelines.
const RANDOM_VICTIMS: u64 = 2;

/// Unbalanced tree search, with work stealing. The default is the benchmark's tree T3.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// The children of the root
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(..=1 << 20))]
    pub roots: u32,
    /// The children of any other node that has some
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=100))]
    pub children: u32,
    /// The probability that a node has children
    #[arg(long, value_name = "P", default_value_t = 0.124875)]
    pub probability: f64,
    /// Chooses the tree
    #[arg(long, value_name = "N", default_value_t = 42)]
    pub seed: u32,
}

/// What a rank's task shares with thieves.
#[derive(Default)]
struct State {
    spare: Vec<Node>,
    /// The ranks that have this one as a lifeline, and found nothing here.
    waiting: Vec<Rank>,
    is_working: bool,
    census: Census,
    thefts: u64,
}

type Pool = Object<Mutex<State>>;
type Work = Task<(Pool, Vec<Node>)>;

fn lock(pool: &Pool) -> MutexGuard<'_, State> {
    pool.lock().expect("a panic ends the job")
}

struct Worker {
    world: World,
    tree: Tree,
    /// Takes a rank's spare nodes. If it has none and the flag is set, it remembers the thief.
    steal: Handler<(Pool, bool), Vec<Node>>,
}

impl Worker {
    /// Explores `nodes` and whatever else it can get, unless the rank is at work already.
    fn work(&self, this: &Work, pool: &Pool, nodes: Vec<Node>) -> gasline::Result<()> {
        let mut state = lock(pool);
        state.spare.extend(nodes);
        if std::mem::replace(&mut state.is_working, true) {
            return Ok(());
        }
        drop(state);
        loop {
            let mut stack = std::mem::take(&mut lock(pool).spare);
            if stack.is_empty() {
                stack = self.find_work(pool)?;
            }
            let mut state = lock(pool);
            if stack.is_empty() && state.spare.is_empty() {
                state.is_working = false;
                return Ok(());
            }
            drop(state);
            while !stack.is_empty() {
                let found = self.tree.explore(&mut stack, STINT);
                self.share(this, pool, &mut stack, found)?;
            }
        }
    }

    /// Sends half of the stack to a rank that waits, or else leaves it for thieves.
    fn share(
        &self,
        this: &Work,
        pool: &Pool,
        stack: &mut Vec<Node>,
        found: Census,
    ) -> gasline::Result<()> {
        let mut state = lock(pool);
        state.census = state.census.plus(found);
        if state.spare.is_empty() {
            state.spare.extend(stack.drain(..stack.len() / 2));
        }
        let thief = if state.spare.is_empty() { None } else { state.waiting.pop() };
        let gift = thief.map(|thief| (thief, std::mem::take(&mut state.spare)));
        state.thefts += u64::from(gift.is_some());
        // A poll may run the handler, which takes the lock.
        drop(state);
        match gift {
            Some((thief, nodes)) => this.spawn(thief, &(pool.clone(), nodes)),
            None => self.world.poll().map(drop),
        }
    }

    /// The lifelines are 1, 2, 4 and so on ranks ahead, so work reaches any rank in a few hops.
    fn find_work(&self, pool: &Pool) -> gasline::Result<Vec<Node>> {
        let (me, size) = (u64::from(self.world.rank()), u64::from(self.world.size()));
        let turn = lock(pool).census.nodes << 2 ^ me << 44;
        let at_random = (0..RANDOM_VICTIMS).map(|step| (random(turn + step) % size, false));
        let lifelines = (0..).map(|bit| 1 << bit).take_while(|ahead| *ahead < size);
        for (ahead, is_lifeline) in at_random.chain(lifelines.map(|ahead| (ahead, true))) {
            let victim = ((me + ahead) % size) as Rank;
            let loot = self.steal.call(victim, &(pool.clone(), is_lifeline))?;
            if !loot.is_empty() {
                return Ok(loot);
            }
        }
        Ok(Vec::new())
    }
}

/// Collective: runs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    let tree = Tree::new(options)?;
    let steal = world.handler(|thief, (pool, is_lifeline): (Pool, bool)| {
        let mut state = lock(&pool);
        state.thefts += u64::from(!state.spare.is_empty());
        if state.spare.is_empty() && is_lifeline && !state.waiting.contains(&thief) {
            state.waiting.push(thief);
        }
        std::mem::take(&mut state.spare)
    })?;
    let worker = Arc::new(Worker { world: world.clone(), tree, steal: steal.clone() });
    let work = world.task(move |this, _, (pool, nodes): (Pool, Vec<Node>)| {
        let worker = Arc::clone(&worker);
        async move { Ok(worker.work(&this, &pool, nodes)?) }
    })?;
    let pool: Pool = world.object(Mutex::default())?;

    // Every rank finds nothing, and so leaves its name with its lifelines.
    work.spawn(world.rank(), &(pool.clone(), Vec::new()))?;
    world.quiesce()?;
    let ((), seconds) = timed(world, || {
        if world.rank() == 0 {
            work.spawn(0, &(pool.clone(), vec![tree.root()]))?;
        }
        Ok(world.quiesce()?)
    })?;

    work.free()?;
    steal.free()?;
    let State { census, thefts, .. } = pool.free()?.ok_or("a handle is left")?.into_inner()?;
    let all = world.allreduce(census, Census::plus)?;
    check(world, world.rank() != 0 || all == tree.explore(&mut vec![tree.root()], usize::MAX))?;
    let (Census { nodes, leaves, depth, .. }, thefts) = (all, world.sum(thefts)?);
    let share = 100.0 * world.max(census.nodes)? as f64 / nodes as f64;
    let summary = format!(
        "unbalanced tree search: {leaves} leaves, to depth {depth}; {thefts} steals, and the \
         busiest rank explored {share:.0}%"
    );
    Ok(Outcome { summary, seconds, work: nodes, unit: "nodes" })
}
