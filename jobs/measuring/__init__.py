"""Measure a job's answers: against gold ones, against another job's, and by a sample that a person reviews."""
