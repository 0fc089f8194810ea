"""The real chart and image on two real kubelets. As a package, its cluster ends with its tests."""
