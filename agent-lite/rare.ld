/* Gathers the code that an idle agent does not run. The kernel maps code 64 KiB at a time, so without this the few
   functions of a heartbeat, scattered through the binary, keep all of it resident. The patterns match mangled names. */
SECTIONS {
  .text.rare : {
    *(.text.*3ssh* .text.*5panes* .text.*6keeper* .text.*5vt100* .text.*3vte* .text.*8transfer* .text.*4exec*)
    *(.text.*agent6update* .text.*7release* .text.*7service* .text.*9firstboot* .text.*6enroll* .text.*4undo*)
    *(.text.*agent3cli* .text.*agent3tcp* .text.*agent5files* .text.*agent6config* .text.*8programs* .text.*6lexopt*)
    *(.text.*agent8commands* .text.*wire7command* .text.*wire8envelope* .text.*3std7process*)
    *(.text.*6Dialer* .text.*link4dial0* .text.*8endpoint* .text.*4http* .text.*8httparse* .text.*10ureq_proto* .text.*4sha1* .text.*4sha2*)
    *(.text.*link3tls* .text.*6webpki* .text.*9pki_types* .text.*6client2hs* .text.*6client3ech* .text.*4msgs9handshake*)
    *(.text.*6client5tls13*Expect[CEFQ]* .text.*12key_schedule*)
    *(.text.*_dalek* .text.*4p256* .text.*10primeorder* .text.*5ecdsa* .text.*13crypto_bigint* .text.*6blake2*)
    *(.text.*4ring2ec* .text.*4ring3rsa* .text.*4ring10arithmetic*)
  }
} INSERT AFTER .text;
