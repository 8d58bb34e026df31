"""The event types of a job. They are stored in `jobs.jsonl`, from which a batch resumes, so they must not change."""

JOB_SENDING = "sending"
"""The job is about to be submitted. The details hold everything that is needed to recover it."""
JOB_SUBMITTED = "job"
"""The provider accepted the job and returned its id."""
JOB_NEVER_SENT = "never sent"
"""The provider did not receive the job, so its circuits can be submitted again at no extra cost."""
