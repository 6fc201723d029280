//! Every command's refusals, and what a requester makes of honest and dishonest answers.

mod commands;
mod consumer;
mod network;
