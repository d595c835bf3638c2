from graphadv.cli import main

raise SystemExit(main())
