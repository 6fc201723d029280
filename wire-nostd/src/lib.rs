//! Limpet wire formats.
#![no_std]

pub mod ssh;
