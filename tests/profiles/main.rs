//! Profiles from recording to export, judged by the real tools that read them.

mod debug_info;
mod exact;
mod exports;
mod html;
mod llvm_text;
mod merge;
mod running;
mod support;
