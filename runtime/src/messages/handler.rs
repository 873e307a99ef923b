//! Typed active messages and remote calls.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use gasline_core::extension::Locate;
use gasline_core::extension::profile::{self, Kind};

use crate::job::lifecycle::{Birth, Revival};
use crate::job::team::Team;
use crate::messages::batch::Batch;
use crate::messages::message::{
    Argument, InPlace, Message, append, take, take_bytes, with_scratch,
};
use crate::messages::messenger::{BATCH, NO_REPLY, RESULTS, Receiver, Request};
use crate::messages::route::{Route, Signature, sender};
use crate::reply::Reply;
use crate::{Rank, Result};

/// A closure that members of a team run on each other, with an argument `A` and a result `R`.
///
/// The closure gets the sender's rank and the argument. It runs on the progress thread, or on a
/// thread that is inside a call of this library, so it must not need a lock that is held across
/// such a call. It may use this rank's part of a [`Shared`](crate::Shared), add to a [`Batch`] and
/// [spawn](crate::Task::spawn) a task; any other call that communicates or waits gives it
/// [`Error::InHandler`](crate::Error::InHandler). If it panics, the job ends with a line that names
/// its rank and the sender. Each message is handled once, in no promised order.
///
/// ```
/// gasline::run(|world| {
///     let square = world.handler(|_from, number: u64| number * number)?;
///     let next = (world.rank() + 1) % world.size();
///     assert_eq!(square.call(next, &12)?, 144);
///     assert_eq!(square.call_many(&[(0, 2), (next, 3)])?, [4, 9]);
///     Ok(square.free()?)
/// });
/// ```
///
/// # Errors
/// A send or a call is refused if its rank is out of range, its argument cannot be encoded, it is made
/// in a handler, or the closure has been freed.
#[derive(Debug)]
pub struct Handler<A: ?Sized, R = ()> {
    route: Arc<Route>,
    types: PhantomData<fn(Box<A>) -> R>,
}

impl<A: ?Sized, R> Clone for Handler<A, R> {
    fn clone(&self) -> Self {
        Self { route: self.route.clone(), types: PhantomData }
    }
}

/// Serves a request of several calls. `run` takes one from the batch, and `append` adds its result.
#[inline(always)]
fn serve_batch<R>(
    request: &mut Request<'_>,
    mut batch: &[u8],
    run: impl Fn(&mut &[u8]) -> Result<R>,
    append: impl Fn(&R, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    if !request.has(RESULTS) {
        while !batch.is_empty() {
            run(&mut batch)?;
        }
        return request.reply(&[]);
    }
    with_scratch(|results| {
        while !batch.is_empty() {
            append(&run(&mut batch)?, results)?;
        }
        request.reply(results)
    })
}

impl Team {
    /// Collective: registers `body` on this rank, and keeps it for as long as any member has a
    /// handle. `A` and `R` are [messages](Message). Members that are not all
    /// at the same call in the source get [`Error::Mismatch`](crate::Error::Mismatch).
    #[track_caller]
    pub fn handler<A: Argument<R, K>, R, K>(
        &self,
        body: impl Fn(Rank, A) -> R + Send + Sync + 'static,
    ) -> Result<Handler<A, R>> {
        let team = self.clone();
        let signature = Signature::of::<Handler<A, R>, _>(&body);
        self.register("handler", signature, move |request: &mut Request<'_>, bytes: &[u8]| {
            let from = sender(&team, request)?;
            if request.has(BATCH) {
                let run = |batch: &mut &[u8]| Ok(body(from, A::take_argument(batch)?));
                return serve_batch(request, bytes, run, A::append_result);
            }
            let result = body(from, A::decode_argument(bytes)?);
            match request.wants_reply() {
                true => A::encode_result(&result, |bytes| request.reply(bytes)),
                false => Ok(()),
            }
        })
    }

    /// Collective: like [`handler`](Self::handler), for a slice of plain data. It is sent from the
    /// caller's borrow, and `body` reads it where it has arrived.
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let total = world.slice_handler(|_, values: &[f64]| values.iter().sum::<f64>())?;
    ///     assert_eq!(total.call(0, &[0.5; 1000])?, 500.0);
    ///     Ok(())
    /// });
    /// ```
    #[track_caller]
    pub fn slice_handler<T: Pod, R: Message<K>, K>(
        &self,
        body: impl Fn(Rank, &[T]) -> R + Send + Sync + 'static,
    ) -> Result<Handler<[T], R>> {
        self.in_place_handler("slice_handler", body)
    }

    /// Collective: like [`slice_handler`](Self::slice_handler), for text.
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let parse = world.str_handler(|_, text| text.parse::<u32>().ok())?;
    ///     assert_eq!(parse.call(0, "12")?, Some(12));
    ///     Ok(())
    /// });
    /// ```
    #[track_caller]
    pub fn str_handler<R: Message<K>, K>(
        &self,
        body: impl Fn(Rank, &str) -> R + Send + Sync + 'static,
    ) -> Result<Handler<str, R>> {
        self.in_place_handler("str_handler", body)
    }

    #[track_caller]
    fn in_place_handler<A: InPlace + ?Sized, R: Message<K>, K>(
        &self,
        call: &'static str,
        body: impl Fn(Rank, &A) -> R + Send + Sync + 'static,
    ) -> Result<Handler<A, R>> {
        let team = self.clone();
        let signature = Signature::of::<Handler<A, R>, _>(&body);
        self.register(call, signature, move |request: &mut Request<'_>, bytes: &[u8]| {
            let from = sender(&team, request)?;
            let run = |bytes: &[u8]| A::read(bytes, |argument| body(from, argument));
            if request.has(BATCH) {
                let run = |batch: &mut &[u8]| run(take_bytes::<A, _>(batch)?);
                return serve_batch(request, bytes, run, append);
            }
            let result = run(bytes)?;
            match request.wants_reply() {
                true => result.encode(|bytes| request.reply(bytes)),
                false => Ok(()),
            }
        })
    }

    #[track_caller]
    fn register<A: ?Sized, R>(
        &self,
        call: &'static str,
        signature: Signature,
        receiver: impl Receiver,
    ) -> Result<Handler<A, R>> {
        let route = Route::register(Birth::new(self, Revival::Never), call, signature, receiver)?;
        Ok(Handler { route, types: PhantomData })
    }
}

impl<A: ?Sized, R> Handler<A, R> {
    /// Has `rank` run the closure, and does not wait for that or for its result.
    /// [`quiesce`](crate::Team::quiesce) does.
    #[inline]
    #[track_caller]
    pub fn send<K>(&self, rank: Rank, argument: &A) -> Result<()>
    where
        A: Message<K>,
    {
        let _call = profile::call("send", Kind::Message);
        let route = &*self.route;
        let (rank, index) = route.target("send", rank)?;
        let sending = route.admit("send")?;
        argument
            .encode(|bytes| route.messenger.send(&sending, rank, [index, NO_REPLY], bytes))
            .here()
    }

    /// Has `rank` run the closure, and returns its result.
    #[inline]
    #[track_caller]
    pub fn call<X, Y>(&self, rank: Rank, argument: &A) -> Result<R>
    where
        A: Message<X>,
        R: Message<Y>,
    {
        let _call = profile::call("call", Kind::BlockingCall);
        let route = &*self.route;
        let target = route.target("call", rank)?;
        let sending = route.admit("call")?;
        argument.encode(|bytes| route.messenger.call(sending, target, bytes, R::decode)).here()
    }

    /// Starts a [`call`](Self::call).
    #[track_caller]
    pub fn call_async<X, Y>(&self, rank: Rank, argument: &A) -> Result<Reply<R>>
    where
        A: Message<X>,
        R: Message<Y>,
    {
        let _call = profile::call("call_async", Kind::Message);
        argument.encode(|bytes| self.route.call_async("call", rank, bytes, R::decode)).here()
    }

    /// Makes a [`call`](Self::call) for each rank and argument, packed into few messages, and
    /// returns their results in the same order.
    #[track_caller]
    pub fn call_many<X, Y>(&self, calls: &[(Rank, A)]) -> Result<Vec<R>>
    where
        A: Message<X> + Sized,
        R: Message<Y>,
    {
        let _call = profile::call("call_many", Kind::Transfer);
        self.route.call_many(
            calls,
            |(rank, argument), batches| {
                self.route.target("call", *rank)?;
                append(argument, batches.next(*rank))
            },
            take,
        )
    }

    /// A sender that packs many small messages into few.
    pub fn batch(&self) -> Batch<A> {
        Batch::new(&self.route)
    }

    /// Collective: waits until the messages that were sent to it have been handled, and then drops the
    /// closure with all that it captured. Clones and batches that remain get
    /// [`Error::Released`](crate::Error::Released).
    #[track_caller]
    pub fn free(self) -> Result<()> {
        self.route.free("free")
    }

    /// Collective: a [`quiesce`](Team::quiesce) and then a [`free`](Self::free), for when tasks may still send to it.
    #[track_caller]
    pub fn release(self) -> Result<()> {
        self.route.release()
    }
}
