"""HTML reports, figures, videos and terminal tables of runs and studies."""
