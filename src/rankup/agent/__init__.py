"""What runs inside the user's image. Nothing here imports rankup."""
