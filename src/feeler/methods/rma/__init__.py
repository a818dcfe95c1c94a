"""RMA (Kumar et al. 2021) and OSI (Yu et al. 2017): a privileged teacher, then a student."""
