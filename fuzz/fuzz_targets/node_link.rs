#![no_main]

limpet_fuzz::target!();
