//! Start-up, settings and ending of Gasline jobs.
