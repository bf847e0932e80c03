//! One program, so that it builds once and can be carried to a GPU.

mod builders;
mod compiling;
mod gpu;
mod launching;
mod recipes;
mod regions;
mod support;
