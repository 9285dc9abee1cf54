"""Weight noise for trainers other than Lightning's."""
