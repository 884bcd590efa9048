"""The mirror of the records in MLflow. The records are the truth."""
