from platform_plugins.cli.main import main

raise SystemExit(main())
