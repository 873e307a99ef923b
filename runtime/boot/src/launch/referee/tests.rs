//! Endings and the cost of start-up, on a simulated clock.
