from onnxconform.cli import main

raise SystemExit(main())
