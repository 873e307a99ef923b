//! The real network, as the protocol sees it.

use std::net::SocketAddr;

use gasline_conduit::{Body, MIN_MESSAGE, Rank};

use crate::directory::{Directory, Route};
use crate::socket::Socket;
use gasline_conduit::reliable::{Network, Profile};

/// The socket, and the routes to peers.
pub struct Link {
    pub socket: Socket,
    pub directory: Directory,
    /// Where the datagram being received came from.
    pub origin: SocketAddr,
    /// A cap on every peer's messages.
    pub largest: usize,
    /// Lines for the debug log, which the next poll hands over.
    pub log: Vec<String>,
}

impl Link {
    pub fn max_message(&self, peer: Rank) -> usize {
        self.directory.max_message(peer).min(self.largest)
    }
}

impl Network for Link {
    type Route = Route;

    fn profile(&self, peer: Rank) -> Profile<Route> {
        Profile {
            max_message: self.max_message(peer),
            window: (self.directory.endpoint(peer).window as usize).max(MIN_MESSAGE),
            certain: self.directory.loopback(peer),
        }
    }

    fn routes(&self, peer: Rank) -> Vec<Route> {
        self.directory.routes(peer)
    }

    fn datagram_size(&mut self, route: &Route) -> usize {
        let size = route.datagram_size();
        let from = route.from.map_or(String::new(), |from| format!(" from {}", from.ip()));
        self.log.push(format!("udp: route to {}{from}, for datagrams of {size} bytes", route.to));
        size
    }

    fn transmit(&mut self, to: &Route, parts: &[Body<'_>], segment: Option<usize>) -> bool {
        self.socket.send(to, parts, segment)
    }

    fn reply(&mut self, peer: Rank, datagram: &[u8]) {
        let mut to = self.origin;
        to.set_ip(to.ip().to_canonical());
        to.set_port(self.directory.endpoint(peer).udp_port);
        for route in self.directory.routes_back(to) {
            self.socket.send(&route, &[Body::from(datagram)], None);
        }
    }
}
