"""From a problem and its options to a spec, and from a spec to each role's parts."""
