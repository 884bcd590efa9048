"""From records to tables, verdicts and figures. A pure function of the records, and free of torch."""
