//! What the safe layer refuses to compile.
//!
//! Reading a buffer while a transfer fills it:
//! ```compile_fail,E0502
//! fn misuse(mut buffer: covey::Buffer<f32>, remote: &covey::Handle) {
//!     let transfer = buffer.read(remote);
//!     let _ = buffer.as_slice();
//!     let _ = transfer.wait();
//! }
//! ```
//!
//! Changing a buffer while a transfer sends it:
//! ```compile_fail,E0502
//! fn misuse(mut buffer: covey::Buffer<f32>, remote: &covey::Handle) {
//!     let transfer = buffer.write(remote);
//!     let _ = buffer.as_mut_slice();
//!     let _ = transfer.wait();
//! }
//! ```
//!
//! Starting a transfer under a slice:
//! ```compile_fail,E0502
//! fn misuse(mut buffer: covey::Buffer<f32>, remote: &covey::Handle) -> f32 {
//!     let values = buffer.as_slice().unwrap();
//!     std::mem::forget(buffer.read(remote));
//!     values[0]
//! }
//! ```
//!
//! Dropping a buffer under a transfer:
//! ```compile_fail,E0505
//! fn misuse(buffer: covey::Buffer<f32>, remote: &covey::Handle) {
//!     let transfer = buffer.write(remote);
//!     drop(buffer);
//!     let _ = transfer.wait();
//! }
//! ```
//!
//! Using a vector that Covey has:
//! ```compile_fail,E0382
//! fn misuse(transport: covey::Transport, mut values: Vec<f32>) {
//!     let _buffer = transport.register(values, &[4]);
//!     values.clear();
//! }
//! ```
//!
//! A slice of memory that peers can write:
//! ```compile_fail,E0599
//! fn misuse(buffer: covey::Buffer<f32>) {
//!     let _ = buffer.share().as_slice();
//! }
//! ```
//!
//! A handle to memory that gives slices:
//! ```compile_fail,E0599
//! fn misuse(buffer: covey::Buffer<f32>) {
//!     let _ = buffer.handle();
//! }
//! ```
//!
//! Keeping a slice while the buffer is lent:
//! ```compile_fail,E0505
//! fn misuse(buffer: covey::Buffer<f32>, peer: covey::Peer) -> f32 {
//!     let values = buffer.as_slice().unwrap();
//!     let _lent = buffer.lend(peer, covey::Access::Write);
//!     values[0]
//! }
//! ```
//!
//! Updating the weights that are being served:
//! ```compile_fail,E0502
//! fn misuse(mut subscriber: covey::Subscriber) -> usize {
//!     let (_, served) = subscriber.current().unwrap();
//!     subscriber.update(0, Default::default()).detach();
//!     served.count()
//! }
//! ```
//!
//! Elements that a peer's bytes could make invalid:
//! ```compile_fail,E0277
//! fn misuse(transport: covey::Transport) {
//!     let _ = transport.alloc::<bool>(&[4]);
//! }
//! ```
//!
//! Using a vector that a collective has:
//! ```compile_fail,E0382
//! fn misuse(group: covey::Group, mut values: Vec<f32>) {
//!     std::mem::forget(group.all_reduce(values, covey::Reduction::Sum));
//!     values.clear();
//! }
//! ```
//!
//! Reducing elements that Covey can only copy:
//! ```compile_fail,E0277
//! fn misuse<T: covey::Element>(group: covey::Group, values: Vec<T>) {
//!     let _ = group.all_reduce(values, covey::Reduction::Sum);
//! }
//! ```
//!
//! Using the root after its runtime:
//! ```compile_fail,E0505
//! fn misuse(runtime: covey::Runtime) {
//!     let root = runtime.root();
//!     drop(runtime);
//!     root.actor_ref();
//! }
//! ```
//!
//! Keeping a handler's context:
//! ```compile_fail,E0521
//! fn misuse<A: covey::Actor>(ctx: &covey::ActorContext<A>) {
//!     let ctx: &covey::Context = ctx;
//!     std::thread::spawn(move || ctx.rank());
//! }
//! ```
//!
//! Acting as a handler from another thread:
//! ```compile_fail,E0277
//! fn misuse<A: covey::Actor>(ctx: &covey::ActorContext<A>) {
//!     std::thread::scope(|scope| drop(scope.spawn(|| ctx.sender())));
//! }
//! ```
//!
//! Keeping an async handler's context:
//! ```compile_fail,E0521
//! fn misuse(ctx: &covey::AsyncContext) {
//!     std::thread::spawn(move || ctx.rank());
//! }
//! ```
//!
//! A channel's window that gives slices:
//! ```compile_fail,E0308
//! fn misuse(transport: covey::Transport, window: std::sync::Arc<covey::Buffer<f32>>) {
//!     let _ = transport.channel_with_window(&Default::default(), &window);
//! }
//! ```
//!
//! Answering a call twice:
//! ```compile_fail,E0382
//! fn misuse(token: covey::Token<()>) {
//!     token.reply(Ok(()));
//!     token.reply(Ok(()));
//! }
//! ```
//!
//! Answering with the wrong type:
//! ```compile_fail,E0308
//! fn misuse(token: covey::Token<covey::Values>) {
//!     token.reply(Ok(covey::ActorRef::default()));
//! }
//! ```
//!
//! State that cannot move between workers:
//! ```compile_fail,E0277
//! struct Misuse(std::rc::Rc<u8>);
//!
//! impl covey::Actor for Misuse {
//!     const NAME: &'static str = "misuse";
//!     type Init = ();
//!     fn start(_: &covey::ActorContext<Self>, _: ()) -> covey::Result<Self> {
//!         Ok(Self(0.into()))
//!     }
//!     fn handlers(_: &mut covey::Handlers<Self>) {}
//! }
//! ```
