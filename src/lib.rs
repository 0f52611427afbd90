//! A post-link optimiser for x86-64 ELF.
