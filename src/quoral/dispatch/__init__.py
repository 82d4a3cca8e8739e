"""Who runs an execution: store leases or Temporal."""
