"""Environment probing interaction policies: EPI (Zhou, Pinto and Gupta 2019) and AL-EPI (Eidelwein 2021)."""
