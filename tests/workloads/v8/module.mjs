import witness from './witness.js';

export function exported() {
  witness.spin();
}
