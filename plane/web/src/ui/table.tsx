import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";

const PAGE = 200;

interface Props<T> {
  rows: T[];
  id: (row: T) => string | number;
  /** Each heading with its cell. On a phone, a row becomes a block and the headings label its lines. */
  columns: Record<string, (row: T) => ComponentChildren>;
  actions?: (row: T) => ComponentChildren;
  empty: ComponentChildren;
}

export function Table<T>({ rows, id, columns, actions, empty }: Props<T>) {
  const [limit, setLimit] = useState(PAGE);
  if (rows.length === 0) return typeof empty === "string" ? <p class="about">{empty}</p> : <>{empty}</>;
  return (
    <div class="table">
      <table>
        <thead>
          <tr>
            {Object.keys(columns).map((heading) => (
              <th key={heading}>{heading}</th>
            ))}
            {actions && <th aria-label="Actions" />}
          </tr>
        </thead>
        <tbody>
          {rows.slice(0, limit).map((row) => (
            <tr key={id(row)}>
              {Object.entries(columns).map(([heading, cell]) => (
                <td key={heading} data-heading={heading}>
                  <div>{cell(row)}</div>
                </td>
              ))}
              {actions && <td class="actions">{actions(row)}</td>}
            </tr>
          ))}
        </tbody>
      </table>
      {rows.length > limit && (
        <button class="quiet more" onClick={() => setLimit(limit + PAGE)}>
          Show more ({(rows.length - limit).toLocaleString()} left)
        </button>
      )}
    </div>
  );
}
