const PATHS = {
  nodes: "M3 13h18v7H3zM7 16.5h.01M11 16.5h.01M7 13V6m10 7V6",
  terminal: "M3 5h18v14H3zM7 10l3 2-3 2m6 1h4",
  jobs: "M8 5v14l11-7z",
  updates: "M12 16V5m-4 4 4-4 4 4M5 20h14",
  lock: "M5 11h14v9H5zm3 0V8a4 4 0 0 1 8 0v3",
  key: "M11 12a4 4 0 1 1-8 0 4 4 0 0 1 8 0h10v4m-4-4v3",
  programs: "M9 8l-5 4 5 4m6-8 5 4-5 4",
  user: "M16 8a4 4 0 1 1-8 0 4 4 0 0 1 8 0M4 21c1-8 15-8 16 0",
  users: "M13 8a3.5 3.5 0 1 1-7 0 3.5 3.5 0 0 1 7 0M2 20c1-7 14-7 15 0m0-15c3 1 3 5 0 6m2 4c2 1 3 3 3 5",
  audit: "M8 6h12M8 12h12M8 18h12M4 6h.01M4 12h.01M4 18h.01",
  record: "M21 12a9 9 0 1 1-18 0 9 9 0 0 1 18 0M10 9v6l5-3z",
  settings: "M4 7h9m4 0h3M4 17h3m4 0h9M15 4v6M9 14v6",
  folder: "M3 6h6l2 2h10v11H3z",
  file: "M6 3h8l4 4v14H6zm8 0v4h4",
  web: "M21 12a9 9 0 1 1-18 0 9 9 0 0 1 18 0H3m9-9c5 5 5 13 0 18-5-5-5-13 0-18",
  plus: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6 6 18",
  menu: "M4 7h16M4 12h16M4 17h16",
  share: "M10 14l4-4m-3-3 2-2a4 4 0 0 1 6 6l-2 2m-4 4-2 2a4 4 0 0 1-6-6l2-2",
  theme: "M20 14A8 8 0 1 1 10 4a7 7 0 0 0 10 10",
  leave: "M10 4H5v16h5m5-12 4 4-4 4m4-4H9",
  limpet: "M12 4c2 0 8 9 10 13.5-2 3.5-18 3.5-20 0C4 13 10 4 12 4zm0 1v15M11 5 7 19.5M13 5l4 14.5",
};

export type IconName = keyof typeof PATHS;

export const Icon = ({ name }: { name: IconName }) => (
  <svg class="icon" viewBox="0 0 24 24" aria-hidden="true">
    <path d={PATHS[name]} />
  </svg>
);
