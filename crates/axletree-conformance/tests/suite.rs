//! The suite passes correct devices.

use axletree_conformance::{Suite, reference};

#[test]
fn the_reference_passes() {
    let report = Suite::new().run(&reference());
    assert!(report.is_ok() && report.unsupported() == 1, "{report}");
}
