apiVersion: v2
name: reopt
description: Makes the running programs of annotated pods faster, with no rebuild or restart
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
